"""Logins and users' secrets, which Redis holds only encrypted."""

SECRET_KEY_VARIABLE = "TOOLQ_SECRET_KEY"
