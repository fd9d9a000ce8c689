"""HTML reports, plots and video."""
