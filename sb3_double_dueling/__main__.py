import sys

from sb3_double_dueling.cli import main

sys.exit(main())
