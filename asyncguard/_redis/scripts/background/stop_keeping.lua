-- Takes `keeper` off the key's keepers. The last one gives the entry an expiry, lest it stay for ever.
-- KEYS: warm, turn, entry
-- ARGV: keeper, linger_ms
redis.call('ZREM', warm, keeper)
if redis.call('EXISTS', warm) == 1 then return 0 end
redis.call('DEL', turn)
if redis.call('PTTL', entry) == -1 then redis.call('PEXPIRE', entry, linger_ms) end
return 1
