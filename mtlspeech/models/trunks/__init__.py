"""The layers that tasks share. A concrete `Trunk` in this package is selected by `net.kind`."""
