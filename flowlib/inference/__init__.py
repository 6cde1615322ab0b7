"""`infer` and its stages. Start reading at `driver.py`."""
