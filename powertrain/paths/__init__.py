"""The paths and URLs that a user gives, on a file system or in object storage."""
