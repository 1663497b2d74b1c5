"""Small utilities that depend on no other part of layerserve."""
