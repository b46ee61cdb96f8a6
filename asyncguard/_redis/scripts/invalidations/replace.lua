-- Deleting comes first, which lets a script write to a full server.
-- KEYS: key
-- ARGV: value
redis.call('UNLINK', key)
redis.call('SET', key, value)
return 1
