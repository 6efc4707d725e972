"""Planning, training and scoring: all that fills a study's folder."""
