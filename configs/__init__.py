"""The bundled recipes, one a file, with the `schema` that they follow and the `loader` that reads them."""
