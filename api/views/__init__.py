"""Shows plans and layouts: in the terminal, as a page, as pictures and as plots."""
