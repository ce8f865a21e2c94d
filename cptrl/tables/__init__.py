"""Reading of users' tables: delimited text, xlsx, Parquet, Feather, JSON or a DataFrame."""
