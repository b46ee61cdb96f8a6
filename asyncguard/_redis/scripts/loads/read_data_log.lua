-- Returns the data tags that were invalidated since the position. If those are over 2,000, and so may have
-- been trimmed, it returns their tables, each with a space in front. If the log was lost, it returns 0.
-- The key is the log, and the argument the position.
local identity, since = ARGV[1]:match('(%S+) (%S+)')
if not identity or tonumber(redis.call('ZSCORE', KEYS[1], '')) ~= tonumber(identity) then return 0 end
if tonumber(since) < 0 then since = '0' end
if redis.call('ZCOUNT', KEYS[1], '(' .. since, '+inf') <= 2000 then
  return redis.call('ZRANGE', KEYS[1], '(' .. since, '+inf', 'BYSCORE')
end
return redis.call('ZRANGE', KEYS[1], '-inf', '(-' .. since, 'BYSCORE')
