-- Returns the header and a byte for each digest, 0 if it is absent; or why the filter is not whole.
-- KEYS: bitmap
-- ARGV: digests
-- GETS: run_id
-- USES: _filter
local header, reason = whole_header(bitmap, run_id)
if not header then return reason end
local verdicts, bits, call, format = {}, header.bits, redis.call, string.format
for at = 1, #digests, 16 do
  local position, step = first_position(header, digests, at)
  local verdict = '\1'
  for i = 0, header.hashes - 1 do
    if call('GETBIT', bitmap, format('%d', position + HEADER_BYTES * 8)) == 0 then
      verdict = '\0'
      break
    end
    position = (position + step + i) % bits
  end
  verdicts[#verdicts + 1] = verdict
end
return {header.raw, table.concat(verdicts)}
