"""A transformers model by its Hub name or folder: its inputs, and the files that it makes."""
