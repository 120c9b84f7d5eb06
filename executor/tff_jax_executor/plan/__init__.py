"""From building blocks to a flat graph, cut into stages. Nothing here knows a device."""
