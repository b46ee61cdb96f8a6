-- The header and the positions are those of _bloom/arithmetic.py.
local HEADER_BYTES, HEADER_BITS, DIGEST = 88, 704, '<I6xxI4I4'
-- Offsets go through `format`: Redis would write a number as a float, which may have an exponent.
local call, format, unpack_struct = redis.call, string.format, struct.unpack

local function read_header(bitmap)
  local raw = redis.pcall('GETRANGE', bitmap, '0', '87')
  if raw == '' then return nil, 'missing' end
  if type(raw) == 'string' and #raw == HEADER_BYTES then
    local magic, hashes, bits, _, built_ms, run_id = unpack_struct('>c4I4I8c24I8c40', raw)
    if magic == 'AGB1' and bits > 0 and hashes > 0 and hashes <= 64
      and call('STRLEN', bitmap) == HEADER_BYTES + math.ceil(bits / 8) then
      return {raw = raw, hashes = hashes, bits = bits, built_ms = built_ms, run_id = run_id}
    end
  end
  return nil, 'unreadable'
end
