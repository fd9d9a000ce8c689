"""One adapter for each kind of controller that is not a plain callable."""
