"""File system operations, tables, console output, sockets and HTML pages."""
