#include "core/shared_error.h"

namespace thinwire {
namespace {

enum class ErrorKind : std::uint8_t { kPeerLost, kTimeout, kMismatch, kOutOfMemory };

}  // namespace

void put_error(ByteWriter& writer, const std::exception_ptr& error, int rank) {
  const auto put = [&](ErrorKind kind, std::int32_t failed_rank, std::string_view message) {
    writer.put(kind).put(failed_rank).put_text(message);
  };
  try {
    std::rethrow_exception(error);
  } catch (const PeerLostError& lost) {
    put(ErrorKind::kPeerLost, lost.rank(), lost.what());
  } catch (const TimeoutError& timeout) {
    put(ErrorKind::kTimeout, rank, timeout.what());
  } catch (const MismatchError& mismatch) {
    put(ErrorKind::kMismatch, rank, mismatch.what());
  } catch (const NoRoomError& out_of_memory) {
    put(ErrorKind::kOutOfMemory, rank, out_of_memory.what());
  } catch (const std::exception& other) {
    put(ErrorKind::kPeerLost, rank, cat("rank ", rank, " left: ", other.what()));
  }
}

std::exception_ptr get_error(ByteReader& reader) {
  constexpr std::size_t kMaxMessageBytes = 4096;
  const auto kind = reader.get<ErrorKind>();
  const auto failed_rank = reader.get<std::int32_t>();
  const std::string message = printable(reader.get_text(), kMaxMessageBytes);
  if (kind == ErrorKind::kTimeout) return std::make_exception_ptr(TimeoutError(message));
  if (kind == ErrorKind::kMismatch) return std::make_exception_ptr(MismatchError(message));
  if (kind == ErrorKind::kOutOfMemory) return std::make_exception_ptr(NoRoomError(message));
  return std::make_exception_ptr(PeerLostError(failed_rank, message));
}

}  // namespace thinwire
