"""From a study's folder to its tables, verdicts and figures. Nothing here loads torch."""
