-- Lets consumers take turns on one key. With step = 'begin', `token` becomes the runner if there is none.
-- Returns the runner, and the last one that succeeded.
-- KEYS: state
-- ARGV: token, step, life_ms
local runner, done = unpack(redis.call('HMGET', state, 'runner', 'done'))
if step == 'begin' and not runner then
  runner = token
  redis.call('HSET', state, 'runner', token)
  redis.call('PEXPIRE', state, life_ms)
elseif step ~= 'begin' and runner == token then
  redis.call('HDEL', state, 'runner')
  if step == 'succeed' then redis.call('HSET', state, 'done', token) end
  redis.call('PEXPIRE', state, life_ms)
end
return {runner or '', done or ''}
