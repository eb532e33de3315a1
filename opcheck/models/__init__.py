"""The things that can be run: references, files in a runtime, and the routes to them."""
