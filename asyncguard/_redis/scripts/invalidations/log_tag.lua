-- The log of the 10,000 users' tags that were invalidated last. Logs the tag unless it is "", and returns
-- the position.
-- KEYS: log
-- ARGV: tag
-- GETS: token
-- USES: invalidations/_log
local identity, latest = open_log(log, token)
if tag ~= '' then
  latest = time_after(latest)
  redis.call('ZADD', log, whole(latest), tag)
  redis.call('ZREMRANGEBYRANK', log, 1, -10001)
end
return whole(identity) .. ' ' .. whole(latest)
