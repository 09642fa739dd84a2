"""Makes tables, plots and pages from the files that runs have stored. It needs no model, data or device."""
