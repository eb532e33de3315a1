"""The folder that ``opcheck run`` puts on the path of a script's child processes."""
