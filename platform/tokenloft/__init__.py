"""The Django project: settings, routes, the HTTP server and the commands that run it."""
