"""CompareData: whether two data sets differ, and how."""
