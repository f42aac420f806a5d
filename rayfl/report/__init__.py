"""Tables, plots and the page that present results."""
