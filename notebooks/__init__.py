"""The packaged notebooks. `flowlib.gallery` lists them."""
