"""Transfer across a family of finite tasks (Abel et al., 2018): jumpstart policies and MaxQInit."""
