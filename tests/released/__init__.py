"""Files that release 0.1.0 wrote: ``write.py`` made ``files.zip``, and ``test_released.py`` opens what is in it."""
