// Reads a bare SentencePiece model. Its own library does the encoding.

#include "common/status.h"
#include "common/text_file.h"
#include "common/unicode.h"
#include "worker/text/piece_model.h"
#include "worker/text/tokenizer_parts.h"

namespace parley {
namespace {

absl::Status ReadModel(const std::string& bytes, TokenizerConfig& config, TokenizerParts& parts) {
  std::string error;
  const std::optional<PieceModel> model = PieceModel::Parse(bytes, error);
  if (!model) return InvalidArgument("not a SentencePiece model (%s)", error);
  const std::vector<PieceModel::Piece> pieces = model->pieces();
  for (int32_t id = 0; id < pieces.size(); ++id) {
    RETURN_IF_ERROR(CheckUtf8(pieces[id].text));
    RETURN_IF_ERROR(parts.vocabulary.Add(pieces[id].text, id));
    if (pieces[id].special) parts.added_tokens.push_back({pieces[id].text, id, /*special=*/true});
  }
  for (const auto& [name, id] : {std::pair("bos_token", model->bos_id()),
                                 {"eos_token", model->eos_id()},
                                 {"unk_token", model->unknown_id()}}) {
    if (id >= 0) config.named_tokens.emplace(name, AddedToken{pieces[id].text, id, true});
  }
  const bool spaced = config.add_prefix_space.value_or(true) && model->adds_leading_space();
  parts.encode = [model = *model, spaced, legacy = config.legacy](
                     std::string_view text, Place place, std::vector<int32_t>& ids) {
    const bool leads = place == Place::kStart || (legacy && place == Place::kInside);
    return model.Encode(text, spaced && leads, ids)
               ? absl::OkStatus()
               : absl::InvalidArgumentError("SentencePiece cannot encode the text");
  };
  parts.decoder = {
      .byte_fallback = true, .replacements = {{"▁", " "}}, .drops_leading_space = spaced};
  parts.unknown_id = model->unknown_id();
  parts.starts_with_bos = config.add_bos_token.value_or(true);
  parts.identity = bytes + (config.legacy ? "legacy" : "");
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadSentencePiece(const std::filesystem::path& path, TokenizerConfig& config,
                               TokenizerParts& parts) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadWholeFile(path));
  return WithContext(ReadModel(bytes, config, parts), path.string());
}

}  // namespace parley
