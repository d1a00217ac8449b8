#!/usr/bin/env python
"""The same program as the installed `tokenloft` command."""

from tokenloft.cli import main

if __name__ == "__main__":
    main()
