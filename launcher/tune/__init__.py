"""`gacc tune`: measuring the settings that change only speed."""
