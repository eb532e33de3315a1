"""The Graphviz process: a job on its input, and a line of base64 for each source on its output."""

import base64
import faulthandler
import json
import sys


def main() -> None:
    # Ends this process even if its parent was killed.
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    import pygraphviz

    for source in job["sources"]:
        drawn = pygraphviz.AGraph(string=source).draw(format=job["format"], prog="dot")
        print(base64.b64encode(drawn).decode())


if __name__ == "__main__":
    main()
