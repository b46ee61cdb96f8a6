def install(app, url, tier):
    pass
