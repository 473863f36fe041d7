"""The links to an installed SciPy: its other public names, and `convlib.scipy.enable`."""
