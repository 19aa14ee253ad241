"""Tables, plots and HTML pages of test results and datasets."""
