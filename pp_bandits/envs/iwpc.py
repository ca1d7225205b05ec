IWPC=None
