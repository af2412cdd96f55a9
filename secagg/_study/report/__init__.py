"""What a run leaves for people to read: a CSV file for each table, and one page with them all."""
