-- KEYS: key
return redis.call('UNLINK', key)
