"""Studies on tables: a site's extract, its scaling, the built-in model, and a run's files."""
