"""The training process. It reads and writes one scratch folder, and reports to its supervisor over a socket.

It never opens the database. It may run at the lowest priority, where a lock that it held could stall the server.
"""
