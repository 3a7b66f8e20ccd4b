#include "core/shared_error.h"

namespace thinwire {
namespace {

enum class Kind : std::uint8_t { kPeerLost, kTimeout, kMismatch, kNoRoom };

}  // namespace

void put_error(ByteWriter& writer, const std::exception_ptr& error, int rank) {
  const auto put = [&](Kind kind, std::int32_t culprit, std::string_view message) {
    writer.put(kind).put(culprit).put_text(message);
  };
  try {
    std::rethrow_exception(error);
  } catch (const PeerLostError& lost) {
    put(Kind::kPeerLost, lost.rank(), lost.what());
  } catch (const TimeoutError& timeout) {
    put(Kind::kTimeout, rank, timeout.what());
  } catch (const MismatchError& mismatch) {
    put(Kind::kMismatch, rank, mismatch.what());
  } catch (const NoRoomError& full) {
    put(Kind::kNoRoom, rank, full.what());
  } catch (const std::exception& other) {
    put(Kind::kPeerLost, rank, cat("rank ", rank, " left: ", other.what()));
  }
}

std::exception_ptr get_error(ByteReader& reader) {
  constexpr std::size_t kLongestMessage = 4096;
  const auto kind = reader.get<Kind>();
  const auto culprit = reader.get<std::int32_t>();
  const std::string message = printable(reader.get_text(), kLongestMessage);
  if (kind == Kind::kTimeout) return std::make_exception_ptr(TimeoutError(message));
  if (kind == Kind::kMismatch) return std::make_exception_ptr(MismatchError(message));
  if (kind == Kind::kNoRoom) return std::make_exception_ptr(NoRoomError(message));
  return std::make_exception_ptr(PeerLostError(culprit, message));
}

}  // namespace thinwire
