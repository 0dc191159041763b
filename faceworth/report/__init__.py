"""The HTML pages: the report, the contact sheet of references, and the review page."""
