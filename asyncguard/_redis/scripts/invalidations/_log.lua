-- A log is a sorted set of names, scored by a microsecond time that only rises. Its member "" has a random
-- score below zero, which tells this log from one that was lost. A position is that score, and the highest.
local function whole(number)
  return string.format('%.0f', number)
end

-- Gives the position, making the log if need be.
local function open_log(log, token)
  local day = '86400000'
  redis.call('PEXPIRE', log, day) -- a write that lets a script go on writing to a full server
  local identity = tonumber(redis.pcall('ZSCORE', log, '')) -- a string from Redis, a number from Dragonfly
  if not identity then
    identity = -1 - tonumber(token:sub(1, 12), 16)
    redis.call('DEL', log)
    redis.call('ZADD', log, whole(identity), '')
    redis.call('PEXPIRE', log, day)
  end
  return identity, tonumber(redis.call('ZRANGE', log, -1, -1, 'WITHSCORES')[2])
end

local function time_after(latest)
  local time = redis.call('TIME')
  return math.max(latest + 1, time[1] * 1e6 + time[2])
end
