# Usage: sh post_file.sh (URL FILE CONTENT_TYPE)... Prints each response on a line.
set -eu
while [ $# -gt 0 ]; do
    curl --http2 --silent --show-error "$1" --data-binary "@$2" --header "Content-Type: $3"
    echo
    shift 3
done
