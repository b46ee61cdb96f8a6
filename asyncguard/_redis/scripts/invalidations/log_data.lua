-- The log of the 10,000 data tags that were invalidated last. Their tables are never trimmed: each is a member
-- with a space in front, and its time below zero. Logs the tags, which spaces part, and returns the position.
-- KEYS: log
-- ARGV: tags
-- GETS: token
-- USES: invalidations/_log
local identity, latest = open_log(log, token)
if tags ~= '' then
  latest = time_after(latest)
  local time, last_table = whole(latest), nil
  for tag in tags:gmatch('[^ ]+') do
    local name = ' ' .. tag:match('^[^:]*')
    if name == last_table then
      redis.call('ZADD', log, time, tag)
    else
      redis.call('ZADD', log, time, tag, '-' .. time, name)
    end
    last_table = name
  end
  redis.call('ZREMRANGEBYRANK', log, redis.call('ZCOUNT', log, '-inf', 0), -10001)
end
return whole(identity) .. ' ' .. whole(latest)
