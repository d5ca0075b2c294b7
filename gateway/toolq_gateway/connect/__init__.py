"""Connect links, and the pages on which a user gives toolq their own credentials for a server."""
