"""The private names of torch that the API needs. No other folder of it may use one."""
