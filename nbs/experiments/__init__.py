"""The papermill notebooks, installed as `fgnb.experiments`."""
