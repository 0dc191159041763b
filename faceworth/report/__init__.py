"""The HTML report and the contact sheet."""
