"""Programs, and the .dlg files that hold them."""
