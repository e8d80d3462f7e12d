"""Lets threads and forked workers read one data set, whatever handles it holds."""
