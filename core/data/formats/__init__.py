"""One reader for each format. Text is never converted: `007`, `1.10` and `NA` stay as they are written."""
